"""The continuous-batching engine: scheduler, jobs, ensembles and the prefix cache."""
