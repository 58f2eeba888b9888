"""An attention rank's side of the exchange: its links, and failover."""
