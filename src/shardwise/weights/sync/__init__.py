"""Publisher and Subscriber: versions, leases, deltas and fan-out."""
