"""The actor, the critics, and the preprocessing that they share."""
