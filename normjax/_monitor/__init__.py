"""`monitor` and `monitor_grad`: readings at the norms of any traced program."""
