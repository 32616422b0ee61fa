"""Whether autocast rounds a row norm's output anyway, so that the norm may write it rounded."""
