"""Policy files, identity, decisions, ownership, state namespaces and the audit log."""
