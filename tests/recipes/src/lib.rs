//! Recipes for retrying things that are not a tower HTTP client. Copy what you need.

pub mod postgres;
pub mod s3;
