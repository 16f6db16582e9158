"""The commands. Each reads its parameters, makes one library call and prints the result."""
