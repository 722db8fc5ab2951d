"""What tests share: a terminal to type in, a cluster behind it, and ways to wait and to look."""
