"""`voltrl new` makes a project of one's own."""
