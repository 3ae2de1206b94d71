"""Images: from what a row holds to ids, and from ids back to pixels."""
