"""What the models that turn mels into sound have in common."""
