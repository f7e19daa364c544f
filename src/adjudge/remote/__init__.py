"""Models that run behind another program's HTTP API."""
