"""A small MCP server on loopback, to try mcp_tools.py with: python mcp_calculator.py PORT"""

import sys

from mcp.server import MCPServer

server = MCPServer("calculator", log_level="WARNING")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
