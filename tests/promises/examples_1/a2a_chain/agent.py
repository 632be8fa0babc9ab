"""An a2a-sdk agent that asks a model, and then hands the result to the next agent, if there is one.

export SLUICEWAY_URL=http://127.0.0.1:8400
python agent.py triage 9001 billing &
python agent.py billing 9002 writer &
python agent.py writer 9003 &
sluiceway serve

The agent holds no key. docs/a2a.md has a request to send.
"""

import sys

import openai
import uvicorn
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Part
from a2a.utils.errors import A2AError
from starlette.applications import Starlette

from sluiceway import SluicewayError
from sluiceway.integrations.a2a import Run

INSTRUCTIONS = {
    "triage": "Say in one line what the customer needs.",
    "billing": "Say what the billing team should do about this.",
    "writer": "Write a short, friendly reply to the customer.",
}


class Link(AgentExecutor):
    def __init__(self, instruction: str, following: str | None) -> None:
        self.instruction = instruction
        self.following = following

    async def work(self, run: Run, text: str) -> str:
        messages = [{"role": "system", "content": self.instruction}, {"role": "user", "content": text}]
        async with openai.AsyncOpenAI(**run.openai) as model:
            reply = await model.chat.completions.create(model="fast", messages=messages)
        answer = reply.choices[0].message.content or ""
        return await run.ask(self.following, answer) if self.following else answer

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        try:
            answer = await self.work(Run(context), context.get_user_input())
        except (openai.APIError, A2AError, SluicewayError) as error:
            await updater.failed(updater.new_agent_message([Part(text=str(error))]))
        else:
            await updater.add_artifact([Part(text=answer)])
            await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def serve(name: str, port: str, following: str | None = None) -> None:
    instruction, url = INSTRUCTIONS[name], f"http://127.0.0.1:{port}/"
    card = AgentCard(
        name=name,
        description=instruction,
        version="1",
        supported_interfaces=[AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id=name, name=name, description=instruction, tags=[name])],
    )
    handler = DefaultRequestHandler(Link(instruction, following), InMemoryTaskStore(), card)
    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)]
    uvicorn.run(Starlette(routes=routes), port=int(port), log_level="warning")


if __name__ == "__main__":
    serve(*sys.argv[1:])
