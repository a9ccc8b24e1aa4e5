"""What `diagnose` computes: it observes the norms, finds the causes, and makes a report."""
