"""For maintainers. No wheel holds these."""
