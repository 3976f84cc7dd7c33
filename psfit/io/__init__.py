"""Tables, model files and terminal output."""
