"""The engine process: scheduler, page pool, model runner and sampler."""
