"""For a user's own files and ideas. They import the library, and never the replication."""
