"""Opens a file, directory, connection or dict of frames as tables with their declared keys. Independent of models."""
