"""One file for each revision of the tables. A revision that has shipped never changes."""
