"""From users' files to examples."""
