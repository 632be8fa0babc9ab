from tests.policy.commands import command
from tests.support.admin import admin, refusal


async def test_a_misspelt_model_is_warned_of(site):
    del site.config["models"]["*"]
    site.configure()
    await site.start()
    made = await admin(site, "PUT", "tenants/initech", {"allow": {"models": ["fast", "fsat"]}})
    assert made.json["warnings"] == ["allow.models.1: `fsat` is not in the config. Did you mean `fast`?"]
    assert (await admin(site, "PUT", "tenants/initech", {"allow": {"models": ["fast"]}})).json[
        "warnings"
    ] == []


async def test_costs_for_a_misspelt_tenant_is_an_error_and_for_an_idle_one_is_empty(site):
    await site.start()
    assert refusal(await admin(site, "GET", "costs?tenant=acmee")) == (404, "not_found")
    assert (await admin(site, "GET", "costs?tenant=globex")).json == {"data": []}
    await site.chat()
    await site.stop()
    wrong = await command(site, "costs", "--tenant", "acmee")
    assert (wrong.code, "Did you mean `acme`?" in wrong.err) == (2, True)
    (site.folder / "policies" / "acme.yaml").unlink()
    assert (await command(site, "costs", "--tenant", "acme", "--month", "2020-01", "--json")).json == []
