from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse


class Checker(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.open = {}

    async def create(self, instance_id=None, create_kwargs=None):
        instance_id, response = await super().create(instance_id)
        self.open[instance_id] = create_kwargs.get("ground_truth")
        return instance_id, response

    async def execute(self, instance_id, parameters, agent_data):
        right = parameters["answer"] == self.open[instance_id]
        agent_data.extra_fields.setdefault("tried", []).append(parameters["answer"])
        text = f"{'right' if right else 'wrong'}, with {len(self.open)} open"
        return ToolResponse(text=text), 1.0 if right else self.config["penalty"], {}

    async def release(self, instance_id):
        del self.open[instance_id]
