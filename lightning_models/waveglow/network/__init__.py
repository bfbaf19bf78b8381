"""The flows as a plain `nn.Module`, and their parts."""
