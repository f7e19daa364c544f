"""The native engine: all prompts in flight form a prefix tree, and each distinct token is computed once."""
