"""The dashboard of cost by tenant."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.panels import board, lines, number, of, ranking, rate, share, shared, total

USD = "currencyUSD"
COST = of("cost_usd_total")
SAVINGS = of("cache_savings_usd_total")
WASTE = of("waste_usd_total")
FORECAST = shared(of("month_forecast_usd"), "tenant")
INPUT = of("tokens_total", 'type=~"fresh|cached|cache_write"')
CACHED = of("tokens_total", 'type="cached"')


def _spend(period: str) -> str:
    return shared(of("spend_usd", f'period="{period}"'), "tenant")


def _used(period: str) -> str:
    budget = shared(of("budget_usd", f'period="{period}"'), "tenant")
    return f"{_spend(period)} / ({budget} > 0)"


def dashboard() -> Dashboard:
    elapsed = 'max(sluiceway_period_elapsed_ratio{period="month"})'
    headline = [
        number("Spend", "In the time range.", total(COST), USD),
        number("Today", "The ledger's exact total for each tenant's day.", f"sum({_spend('day')})", USD),
        number(
            "This month", "The ledger's exact total for each tenant's month.", f"sum({_spend('month')})", USD
        ),
        number(
            "Month forecast", "At each tenant's pace so far, by its own calendar.", f"sum({FORECAST})", USD
        ),
        number("Saved by caching", "In the time range.", total(SAVINGS), USD),
        number(
            "Calls with no price",
            "Their cost is in none of these figures. Set `price` in the config.",
            f"round({total(of('unpriced_calls_total'))})",
            "short",
            warn=[1],
        ),
        ranking("Spend by tenant", "In the time range.", total(COST, "tenant"), "{{tenant}}", USD),
        lines(
            "Spend per hour",
            "The rate of spending, by tenant.",
            {"{{tenant}}": f"3600 * {rate(COST, 'tenant')}"},
            USD,
            stacked=True,
            width=16,
        ),
    ]
    budgets = [
        *(
            ranking(
                f"{adjective} budget used",
                f"Tenants with `budget.{period}`.",
                _used(period),
                "{{tenant}}",
                "percentunit",
                warn=[0.75, 0.9],
                width=6,
            )
            for adjective, period in (("Monthly", "month"), ("Daily", "day"))
        ),
        lines(
            "Burn against the monthly budget",
            "A tenant above the line will run out early. The line is up to 14 hours off in other zones.",
            {"{{tenant}}": _used("month"), "share of the UTC month that is over": elapsed},
            "percentunit",
        ),
    ]
    sources = [
        ranking(
            f"Top {label}s",
            "In the time range. `__other__` holds the names past the tenant's bound on series.",
            f'label_replace({total(COST, f"tenant, {label}")}, "{label}", "(untagged)", "{label}", "")',
            f"{{{{tenant}}}}: {{{{{label}}}}}",
            USD,
        )
        for label in ("agent", "route", "model")
    ]
    tokens = [
        lines(
            "Tokens per minute",
            "Each token is under one type, so `output` leaves out `reasoning`.",
            {"{{type}}": f"60 * {rate(of('tokens_total'), 'type')}"},
            "short",
            stacked=True,
        ),
        ranking(
            "Input read from cache",
            "The share of input tokens, in the time range.",
            share(total(CACHED, "tenant"), total(INPUT, "tenant")),
            "{{tenant}}",
            "percentunit",
            width=6,
        ),
        ranking("Cache savings", "In the time range.", total(SAVINGS, "tenant"), "{{tenant}}", USD, width=6),
    ]
    waste = [
        lines(
            "Waste per hour",
            "Spend on loops, repeats, retries, hand-backs and cache misses.",
            {"{{kind}}": f"3600 * {rate(WASTE, 'kind')}"},
            USD,
            stacked=True,
        ),
        ranking(
            "Waste", "In the time range.", total(WASTE, "tenant, kind"), "{{tenant}}: {{kind}}", USD, width=6
        ),
        ranking(
            "Spend that was wasted",
            "The share of each tenant's, in the time range.",
            share(total(WASTE, "tenant"), total(COST, "tenant")),
            "{{tenant}}",
            "percentunit",
            warn=[0.1, 0.25],
            width=6,
        ),
    ]
    rows = {
        "Spend": headline,
        "Budgets": budgets,
        "Where it goes": sources,
        "Waste": waste,
        "Tokens and caching": tokens,
    }
    return board("cost", "cost by tenant", "What each tenant spends, and on what.", "24h", rows)
