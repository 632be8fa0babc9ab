"""Builds a SQL report from a request in words, in five stages."""

import contextlib
import sqlite3
from dataclasses import dataclass
from typing import Annotated

from sluiceway import (
    END,
    Agent,
    Context,
    Graph,
    Skill,
    State,
    append,
    branch,
    flow,
    node,
    parallel,
    sequence,
    stages,
    validate,
)

TABLES = """
CREATE TABLE customers (id INTEGER, region TEXT);
CREATE TABLE orders (id INTEGER, customer_id INTEGER, placed_on DATE, total REAL, refunded REAL);
"""
GLOSSARY = {"revenue": "total minus refunded", "active": "has ordered in the last 90 days"}


@dataclass
class Plan:
    title: str
    columns: list[str]


class Knowledge(State):
    tables: str
    terms: dict[str, str]


class Clarity(State):
    question: str
    answers: Annotated[list[str], append] = []


class Build(State):
    sql: str = ""
    problem: str = ""


class Report(State):
    title: str
    query: str
    review: str


class Builder(State):
    input: str
    knowledge: Knowledge
    clarity: Clarity
    plan: Plan
    build: Build
    output: Report


@node(writes="tables")
def read_tables() -> str:
    return TABLES


@node(writes="terms")
def find_terms(input: str) -> dict[str, str]:
    return {term: meaning for term, meaning in GLOSSARY.items() if term in input.lower()}


find_gap = node(
    Agent("fast", "Ask the one question that this report request leaves open. If there is none, say CLEAR."),
    name="find_gap",
    reads=["input", "knowledge", "answers"],
    writes="question",
)


def is_clear(question: str, answers: list[str]) -> bool:
    return question.strip(" .\n") == "CLEAR" or len(answers) == 2


@node(writes="answers")
async def ask(question: str, ctx: Context) -> list[str]:
    return [f"{question} {await ctx.ask(question)}"]


design = node(
    Agent("fast", "Plan the report.", output=Plan),
    name="design",
    reads=["input", "knowledge", "answers"],
    writes="plan",
)

WRITE = "Write one SQLite SELECT for the plan, mending the problem if there is one. Reply with bare SQL."
BRIEF = ["plan", "knowledge", "answers", "build"]
write_sql = node(Agent("fast", WRITE), name="write_sql", reads=BRIEF, writes="sql")
write_sql_carefully = node(Agent("strong", WRITE), name="write_sql_carefully", reads=BRIEF, writes="sql")


@node(writes="sql")
def blank_report(plan: Plan) -> str:
    """The last resort: the right columns and no rows, for a person to finish."""
    names = ", ".join('NULL AS "{}"'.format(column.replace('"', '""')) for column in plan.columns)
    return f"SELECT {names} WHERE false"


@node(writes="problem")
def check_sql(sql: str, tables: str, plan: Plan) -> str:
    with contextlib.closing(sqlite3.connect(":memory:")) as scratch:
        scratch.executescript(tables)
        try:
            columns = [
                column[0]
                for column in scratch.execute(f"SELECT * FROM ({sql.strip(' ;')}) LIMIT 0").description
            ]
        except sqlite3.Error as error:
            return str(error)
    return "" if columns == plan.columns else f"The columns are {columns}, not {plan.columns}."


review = node(
    Agent(
        "fast",
        "Say in two sentences whether the query answers the request.",
        skills=[
            Skill(
                "money", "Reviewing sums of money", "Refunds come off revenue. Never sum across a join twice."
            ),
            Skill(
                "dates", "Reviewing date ranges", "A range includes its first day and leaves out its last."
            ),
        ],
    ),
    name="review",
    reads=["input", "answers", "sql"],
    writes="output.review",
)


@node(writes=["title", "query"])
def publish(plan: Plan, sql: str) -> tuple[str, str]:
    return plan.title, sql


graph = Graph(
    Builder,
    stages(
        knowledge=parallel(read_tables, find_terms),
        clarify=flow({find_gap: branch(is_clear, {True: END, False: ask}), ask: find_gap}, limits={ask: 2}),
        design=design,
        build=validate(
            write_sql,
            check=check_sql,
            problem="problem",
            retries=2,
            fallbacks=[write_sql_carefully, blank_report],
        ),
        review=sequence(review, publish),
    ),
    description="Turns a request for a report into checked SQL.",
)
