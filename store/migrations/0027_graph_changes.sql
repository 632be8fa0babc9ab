-- Each version that was saved in the console, and each change to a graph's traffic. Rows are only added.
CREATE TABLE graph_changes (
    revision BIGINT PRIMARY KEY,  -- one above the last that its writer had read, so no change is made blind
    sealed $bytes NOT NULL  -- under the gateway's own key
);

-- A version's latest scoring. It names runs, and holds none of their text.
CREATE TABLE graph_scores (
    graph TEXT NOT NULL,
    version TEXT NOT NULL,
    tenant TEXT NOT NULL,
    sealed $bytes NOT NULL,
    PRIMARY KEY (graph, version, tenant)
);
