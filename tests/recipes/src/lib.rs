//! Recipes for real clients. Copy what you need.

pub mod github;
pub mod kubernetes;
pub mod openai;
pub mod postgres;
pub mod s3;
