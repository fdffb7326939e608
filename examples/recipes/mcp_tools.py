"""Offer the model every tool of the MCP server at MCP_URL: agent.tools=examples/recipes/mcp_tools.py:tools"""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

from mcp import Client

URL = os.environ["MCP_URL"]


def as_function(tool):
    async def call(**arguments):
        async with Client(URL) as client:
            result = await client.call_tool(tool.name, arguments)
        text = "\n".join(part.text if part.type == "text" else f"[{part.type}]" for part in result.content)
        if result.is_error:
            raise RuntimeError(text)  # the model is told, and tools/errors counts it
        return text

    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    call.schema = {"type": "function", "function": function}
    return call


async def list_tools():
    async with Client(URL) as client:
        page = await client.list_tools()
        found = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            found += page.tools
    return found


with ThreadPoolExecutor(1) as thread:  # this file may be imported on a thread that has an event loop already
    tools = [as_function(tool) for tool in thread.submit(asyncio.run, list_tools()).result(timeout=60)]
