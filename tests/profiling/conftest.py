from reports.browsing import browser, visit  # noqa: F401
