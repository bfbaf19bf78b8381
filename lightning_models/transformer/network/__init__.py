"""The encoder-decoder as a plain `nn.Module`, and its parts."""
