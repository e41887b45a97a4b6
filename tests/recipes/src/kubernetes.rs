//! kube. A watch gets its response head at once, so its silence never meets the layer.

use kube::{
    Client, Config,
    client::{Body, ClientBuilder},
};
use tower::{buffer::Buffer, layer::layer_fn};
use tower_http_retry::{RetryLayer, UnsafeMethods};

pub fn client(mut config: Config) -> kube::Result<Client> {
    config.default_retry = false;
    let retry =
        RetryLayer::default().unsafe_methods(UnsafeMethods::WhenRefused).return_last_response();
    // The buffer makes kube's service `Clone`.
    let layer = layer_fn(|http| retry.layer_copying(Buffer::new(http, 1024), Body::try_clone));
    Ok(ClientBuilder::try_from(config)?.with_layer(&layer).build())
}
