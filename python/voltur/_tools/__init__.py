"""The command line and what it runs. Nothing here is imported with voltur."""
