"""The networks: one file for each aggregator, and the parts that go before them."""
