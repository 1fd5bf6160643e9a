"""What tensor names and configs tell about a model, with no list per architecture."""
