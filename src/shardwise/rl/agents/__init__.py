"""Episodes: an agent is an async function of a `Policy`."""
