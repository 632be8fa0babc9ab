"""JSON keys that say what their value is."""


def told_type(key: str, parent: str, value: str) -> str | None:
    return {"email": "EMAIL", "phone": "PHONE", "password": "SECRET"}.get(key) if value else None
