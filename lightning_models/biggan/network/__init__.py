"""The generator and the discriminator as plain `nn.Module`s."""
