"""What may change from call to call without a new capture: host scalars, and branches on finiteness."""
