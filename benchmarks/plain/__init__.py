"""Each network's plain formula: stock operators on our modules' parameters. Tests hold the tuned paths to these."""
