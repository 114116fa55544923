"""Which rows are held out, and when a change counts as a gain."""
