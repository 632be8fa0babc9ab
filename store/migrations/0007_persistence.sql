-- What LangGraph's checkpointer and store keep here. Names are keyed digests, and values are sealed.

-- Only this table has user_id and at. The others hang on it, so that erasure and retention take a
-- thread whole: a checkpoint without its ancestors' values could not be resumed.
CREATE TABLE langgraph_threads (
    tenant TEXT NOT NULL,
    thread TEXT NOT NULL,
    namespace TEXT NOT NULL,
    user_id TEXT NOT NULL,
    at DOUBLE PRECISION NOT NULL,  -- of the last write
    trail $bytes NOT NULL,
    PRIMARY KEY (tenant, thread)
);

CREATE TABLE langgraph_checkpoints (
    tenant TEXT NOT NULL,
    thread TEXT NOT NULL,
    subgraph TEXT NOT NULL,
    id TEXT NOT NULL,
    body $bytes NOT NULL,
    PRIMARY KEY (tenant, thread, subgraph, id),
    FOREIGN KEY (tenant, thread) REFERENCES langgraph_threads ON DELETE CASCADE
);

-- A channel's value is stored once for each version, however many checkpoints have that version.
CREATE TABLE langgraph_values (
    tenant TEXT NOT NULL,
    thread TEXT NOT NULL,
    version TEXT NOT NULL,
    body $bytes NOT NULL,
    PRIMARY KEY (tenant, thread, version),
    FOREIGN KEY (tenant, thread) REFERENCES langgraph_threads ON DELETE CASCADE
);

CREATE TABLE langgraph_writes (
    tenant TEXT NOT NULL,
    thread TEXT NOT NULL,
    checkpoint TEXT NOT NULL,
    slot TEXT NOT NULL,
    body $bytes NOT NULL,
    PRIMARY KEY (tenant, thread, checkpoint, slot),
    FOREIGN KEY (tenant, thread) REFERENCES langgraph_threads ON DELETE CASCADE
);

-- The store's items are rows of state, whose namespaces cannot be listed. This names those in use.
CREATE TABLE langgraph_roots (
    tenant TEXT NOT NULL,
    user_id TEXT NOT NULL,
    digest TEXT NOT NULL,
    version BIGINT NOT NULL,  -- of the last item put
    name $bytes NOT NULL,
    PRIMARY KEY (tenant, user_id, digest)
);
