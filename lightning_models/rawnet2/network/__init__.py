"""The embedding network as a plain `nn.Module`, and its parts."""
