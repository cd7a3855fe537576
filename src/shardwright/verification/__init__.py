"""`sw.verify`: compares one compiled step with the eager one."""
