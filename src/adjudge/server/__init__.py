"""The System One HTTP API and the playground. docs/server.md is its manual."""
