//! The `#[scenario]` attribute, which registers a function of the `scenario` program as a test.

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

/// Keeps the function, and adds `register!((OPTIONS) NAME);`, a macro of the `scenario` program.
#[proc_macro_attribute]
pub fn scenario(options: TokenStream, mut function: TokenStream) -> TokenStream {
    let mut tokens = function.clone().into_iter();
    tokens.find(|token| token.to_string() == "fn");
    let name = tokens.next().expect("a scenario is a function");
    let options = TokenTree::from(Group::new(Delimiter::Parenthesis, options));
    let arguments = Group::new(Delimiter::Brace, [options, name].into_iter().collect());
    function.extend("register!".parse::<TokenStream>());
    function.extend([TokenTree::from(arguments)]);
    function
}
