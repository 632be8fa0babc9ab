# What each public view and column means. `make docs` joins this with the real columns and their types.

# Columns that mean the same in every view that has them.
shared:
  tenant: The tenant.
  user_id: A random id for the end user. Erasure unlinks it from their name.
  run_id: The run.
  call_id: The call.
  agent: The agent that made the call.
  key: The name of the key that began the run.
  graph: The graph's name.
  inferred: Whether the run, agent or route was inferred from the traffic, rather than tagged.
  started_at: When it started.
  duration_ms: How long it took.
  trace_id: The trace that it belongs to.
  span_id: Its span in that trace.
  parent_span_id: The parent of that span.
  body: Masked JSON.

views:
  calls:
    about: The ledger, with a row for each attempt to reach a model or an agent.
    columns:
      parent_id: The call that caused this one.
      thread: A hash of the name of the call's conversation, keyed by the tenant. NULL if it has none.
      route: The route tag, or the path of the agent that made the call.
      kind: "`llm`, `a2a` or `mcp`."
      endpoint: Which API was called.
      model: The model name that was sent upstream.
      alias: The name that the caller asked for.
      upstream: The upstream that the call went to.
      attempt: The number of this attempt, from 1.
      fallback: Whether the attempt went to a fallback model.
      status: The HTTP status. It is 499 if the caller left, and 502 for a stream that broke off. A stream that ends with an error event keeps its 200, and has an `error`.
      error: A short code for what went wrong.
      finish_reason: Why the reply ended, which is `stop`, `length`, `tool_call`, `content_filter` or `error`.
      input_tokens: All input, including `cached_tokens` and `cache_write_tokens`.
      cached_tokens: Input read from the prompt cache.
      cache_write_tokens: Input written to the prompt cache.
      output_tokens: All output, including `reasoning_tokens`.
      reasoning_tokens: Output spent on reasoning.
      history_tokens: The share of the input, by length, that is earlier turns sent again.
      cost_usd: NULL if no price is known. An A2A call costs 0, and the agent's own calls have their own rows.
      charge: What the tenant is charged, at its rate and markup when the call began. Without `billing` it is the cost. For evals it is 0.
      currency: The currency of `charge`. Group by it whenever you add charges.
      local_started_at: When it started, by the clock of the time zone that the tenant then had.
      cache_savings_usd: What the prompt cache saved.
      usage_source: "`reported`, `estimated` or `none`."
      first_token_ms: The time to a stream's first event.
      overhead_ms: The time before the request left the gateway.
  runs:
    about: A row for each run, which is either a graph's run or plain calls that share a run id.
    columns:
      graph: The graph's name, or NULL for a run of plain calls.
      version: The graph's version.
      status: >-
        `running`, `waiting`, `done`, `failed` or `cancelled`. A run of plain calls is `waiting` while a tool call of its
        is held. It has `failed` if its last call did, or if it began no call after a refusal, a rejection or an expired approval.
        It is otherwise `done`, even if more calls will come.
      reason: A short code for why the run stopped.
      route: >-
        The members chosen, in order. For plain calls it is the first of these that exists: the inferred route,
        the A2A agents called, the route tags, the agent tags. Consecutive repeats are merged.
        NULL where the traffic did not show it.
      calls: The number of calls.
      unpriced_calls: The number of calls with no known price.
      cost_usd: The cost of the calls with a known price.
      charge: The charge for the calls with a known price. NULL if the tenant's currency changed during the run.
      currency: The currency of `charge`. NULL if it changed, or if the run made no calls.
      input_digest: A hash of the raw input, keyed by the tenant. Labels are matched by it.
      thread: A hash of the conversation's name, keyed by the tenant. NULL for a run that is on no thread.
      context_digest: A hash of the conversation's earlier inputs. NULL for a first turn.
      branches: >-
        Empty unless members ran side by side. Then it has an entry for each member of `route`, with `/FORK:BRANCH` for
        each fork that the member ran in.
      is_eval: Whether `eval run` made the run.
      updated_at: When the run last changed.
      duration_ms: The time spent in calls. Waiting for an approval adds nothing.
  steps:
    about: A row for each attempt at a node, and for each routing decision.
    columns:
      step_id: The step.
      kind: "`node`, `decision`, `handback`, `approval`, `tool` or `skill`."
      node: The node's name.
      path: The members and subgraphs that contain the node, outermost first.
      stage: The stage that contains the node.
      attempt: The number of this attempt, from 1.
      status: How the step ended.
      error: The kind of error, never its message.
      choice: For a decision, the member chosen.
      decided_by: For a decision, `model`, `router`, `rule`, `user` or `inferred`.
      confidence: For a decision, the router's or the model's confidence.
      fitted_on: For a learned router's decision, whether the router was fitted on this input.
      snapshot: What the step wrote, as masked JSON.
  waste:
    about: A row for each call that was [wasted](../operate/console.md#waste). No dollar is in two rows.
    columns:
      kind: "`loop`, `repeat`, `retry`, `hand_back` or `cache_miss`."
      route: The call's route.
      model: The call's model, or its tool.
      local_started_at: When it started, by the tenant's clock.
      cost_usd: The part of the call's cost that was wasted. NULL if no price is known.
      charge: The same part of its charge.
      currency: The currency of `charge`.
  labels:
    about: Each run's latest label from a person, and the latest that a model proposed.
    columns:
      expected: The route that the run should have taken.
      source: "`feedback`, `terminal`, `console`, `file` or `model`."
      by_model: Whether a model proposed the label.
      labelled_at: When the label was given.
  scores:
    about: Each run's latest score from `POST /v1/feedback`, with what the run was at that time.
    columns:
      score: From 0 to 1.
      comment: The masked comment. NULL if there was none, or once it has expired.
      version: The graph's version.
      route: As in `runs`.
      agents: The agents that made the run's calls.
      scored_at: When the score was given.
  audit:
    about: The audit log. It holds no content.
    columns:
      action: What happened, such as `denied`.
      subject: What the action was about, such as `models:gpt-4o`.
      rule: The policy rule that decided.
      policy_version: A digest of the policy's files.
      key: The name of the key that caused the entry.
      agent: The agent that caused the entry.
      happened_at: When it happened.
      number: The entry's position in the chain.
      mac: A keyed hash of this entry and the one before it.
  captures:
    about: The messages that each call sent and received.
    columns:
      request: The digests of the request's messages.
      reply: The digests of the reply's messages.
  messages:
    about: Masked messages. Each is stored once for a tenant and end user.
    columns:
      digest: Identifies the message in `captures`.
  snapshots:
    about: What each step wrote, masked.
    columns:
      step_id: The step. The ids `input` and `output` stand for the run's own input and output, `comment_…` for a comment in `scores`, and an approval's id for what it held.
