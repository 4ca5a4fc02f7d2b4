"""Finding the loops of a reply that would never end."""
