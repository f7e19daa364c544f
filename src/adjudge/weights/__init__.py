"""Reading stored weights."""
