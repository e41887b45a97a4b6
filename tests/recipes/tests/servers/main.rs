//! Tests against PostgreSQL, an S3 server and nginx. `.ci/servers` sets the variables they read.

mod crawl;
mod downloads;
mod operations;
mod proxy;
mod support;
