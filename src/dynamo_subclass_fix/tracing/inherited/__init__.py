"""Plain Python that Dynamo gets wrong. Torch alone is spared that where it gives up at a subclass, and we trace on."""
