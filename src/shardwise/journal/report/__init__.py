"""`report.html`: one page with no scripts and no links, built from the run folder alone."""

from shardwise.journal.report.excerpts import highlights
from shardwise.journal.report.page import write_report

__all__ = ["highlights", "write_report"]
