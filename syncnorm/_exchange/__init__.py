"""What ranks need to exchange statistics: groups, tags, peer set-up and the desync check."""
